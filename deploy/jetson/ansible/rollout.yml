# ansible-playbook -i INVENTORY rollout.yml [-e {bundle|catalog|pack|revocations}=FILE]
# With no file, or with --check, it only lists the devices. docs/jetson.md has the other variables.
#
# Ansible would skip the listing if a batch failed, so a device's failure is first only recorded in
# `failure_message`, which makes the later batches skip. The last task then fails those devices.

- name: Roll out, to the canary first and then in batches
  hosts: plateful
  serial: ["{{ canary | default(1) }}", "{{ batch | default('25%') }}"]
  gather_facts: false
  ignore_unreachable: true
  environment: &client_environment
    PLATEFUL_SERVER: "{{ plateful_server | default('') }}"
    PLATEFUL_IDENTITY: "{{ plateful_identity | default('') | expanduser }}"
  vars:
    input_paths: "{{ [bundle | default(none), catalog | default(none), pack | default(none), revocations | default(none)] | reject('none') | list }}"
    source_path: "{{ [lookup('env', 'PWD'), input_paths[0] | expanduser] | path_join }}"
    is_remote: "{{ ansible_connection | default('ssh') != 'local' }}"
    payload_path: "{{ [temporary_directory.path, 'payload'] | path_join if is_remote | bool else source_path }}"
    force_arguments: "{{ ['--force'] if force | default(false) | bool else [] }}"
    failed_devices: "{{ ansible_play_hosts_all | map('extract', hostvars) | selectattr('failure_message', 'defined') | list }}"
  tasks:
    - name: Skip the device if there is no file to send, or after a failure
      ansible.builtin.meta: end_host
      when: input_paths | length == 0 or ansible_check_mode or (halt | default(true) | bool and failed_devices | length > 0)

    - name: Apply the file to the device
      block:
        - name: Validate the input file
          ansible.builtin.assert:
            that: [input_paths | length == 1, source_path is file]
            fail_msg: "set exactly one of bundle, catalog, pack and revocations to an existing file; got {{ input_paths }}"
            quiet: true

        - name: Create a temporary directory
          ansible.builtin.tempfile: {state: directory, prefix: plateful-}
          register: temporary_directory
          changed_when: false
          when: is_remote | bool

        - name: Fail if the device is unreachable
          ansible.builtin.fail: {msg: "{{ temporary_directory.msg }}"}
          when: temporary_directory is unreachable

        - name: Copy the file
          ansible.builtin.copy: {src: "{{ source_path }}", dest: "{{ payload_path }}", mode: "0600"}
          changed_when: false
          when: is_remote | bool

        - name: Read the device's status
          ansible.builtin.command: plateful status --json
          register: initial_status_result
          changed_when: false

        - name: Update to the bundle
          ansible.builtin.include_tasks: bundle.yml
          when: bundle is defined

        - name: Sync to the catalog
          ansible.builtin.include_tasks: catalog.yml
          when: catalog is defined

        - name: Import the pack
          ansible.builtin.command: {argv: [plateful, import, --json, "{{ payload_path }}"]}
          register: import_result
          changed_when: import_result.rc == 0 and (import_result.stdout | from_json).get('change', 0) is not none
          when: pack is defined

        - name: Report the pack's values and deleted samples that the device did not import
          ansible.builtin.debug:
            msg: {differences: "{{ report.differences }}", deleted_count: "{{ report.deleted_count }}"}
          vars: {report: "{{ import_result.stdout | default('{}', true) | from_json }}"}
          when: report.differences | default([]) | length > 0 or report.deleted_count | default(0) > 0

        - name: Send the revocation list
          ansible.builtin.command: {argv: [plateful, certs, send, --json, "{{ payload_path }}"]}
          register: revocation_result
          changed_when: >-
            revocation_result.rc == 0 and
            (revocation_result.stdout | from_json).revoked_certificates !=
            (initial_status_result.stdout | from_json).revoked_certificates
          when: revocations is defined

        - name: Fail if the device became unreachable
          ansible.builtin.fail: {msg: the connection was lost}
          when: "[import_result, revocation_result, commit_result | default({}), catalog_result | default({})] | select('unreachable') | list | length > 0"

        - name: Record the success
          ansible.builtin.set_fact: {rollout_succeeded: true}

      rescue:
        - name: Record the failure
          ansible.builtin.set_fact:
            failure_message: >-
              {{ ansible_failed_task.name }}:
              {{ ansible_failed_result.stderr_lines | default([]) | last | default(ansible_failed_result.msg) }}

        - name: Roll back the release that this run deployed
          ansible.builtin.command: plateful update rollback --release {{ deployed_release }}
          when: deployed_release is defined
          ignore_errors: true # The listing shows a release that is still on trial.

        - name: Roll back the catalog that this run applied
          ansible.builtin.command: plateful catalog rollback {{ (catalog_result.stdout | from_json).change_id | int }}
          when: catalog_result | default({}) is changed
          ignore_errors: true # The listing shows the catalog that is in effect.

      always:
        - name: Delete the temporary directory
          ansible.builtin.file: {path: "{{ temporary_directory.path }}", state: absent}
          changed_when: false
          when: temporary_directory.path is defined

- name: List each device's release
  hosts: plateful
  gather_facts: false
  ignore_unreachable: true
  environment: *client_environment
  tasks:
    - name: Read the device's status
      ansible.builtin.command: plateful status --json
      register: final_status_result
      changed_when: false
      failed_when: false
      check_mode: false

    - name: Print the releases
      ansible.builtin.debug:
        msg: "{{ lookup('template', 'releases.j2').splitlines() }}"
      run_once: true

    - name: Fail the devices whose rollout failed
      ansible.builtin.fail: {msg: "{{ failure_message }}"}
      when: failure_message is defined
