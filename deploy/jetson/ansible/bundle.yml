# Updates one device to a bundle. If a task fails, rollout.yml rolls back `deployed_release`.

- name: Stage the bundle
  ansible.builtin.command:
    argv: "{{ ['plateful', 'update', 'stage', '--json', payload_path] + force_arguments + shadow_arguments }}"
  vars:
    shadow_arguments: "{{ ['--shadow', shadow_share | string] if shadow_share is defined else [] }}"
  register: stage_result
  changed_when: false

- name: Record the release, unless the device has already committed it
  ansible.builtin.set_fact: {deployed_release: "{{ staged_release }}"}
  vars:
    staged_release: "{{ (stage_result.stdout | from_json).release }}"
    initial_status: "{{ initial_status_result.stdout | from_json }}"
  when: initial_status.release != staged_release | int or initial_status.on_trial

- name: Gate, activate, check and commit the release
  when: deployed_release is defined
  vars:
    is_canary: "{{ ansible_play_hosts_all[0] in ansible_play_batch }}"
  block:
    - name: Let the canary run the release in shadow mode
      ansible.builtin.wait_for: {timeout: "{{ shadow_seconds }}"}
      when: is_canary | bool and shadow_seconds | default(0) | int > 0

    # The other devices' gates apply too, as `activate` rejects a release that fails.
    - name: Check the canary's gate
      ansible.builtin.command: plateful update gate --json {{ '--require-pass' if require_pass | default(false) | bool else '' }}
      changed_when: false
      register: gate_result
      when: is_canary | bool and not force_arguments

    - name: Fail if the canary was unreachable during the check
      ansible.builtin.fail: {msg: the connection was lost}
      when: gate_result is unreachable

    - name: Activate the release
      ansible.builtin.command: plateful update activate --release {{ deployed_release }} {{ force_arguments | join }}

    - name: Run the trial
      ansible.builtin.import_tasks: trial.yml

    - name: Commit the release
      ansible.builtin.command: plateful update commit --release {{ deployed_release }}
      register: commit_result
