# Syncs one device to a signed catalog file. If a task fails, rollout.yml rolls back that change.

- name: Apply the catalog
  ansible.builtin.command:
    argv: "{{ ['plateful', 'catalog', 'apply', '--json', payload_path] + force_arguments }}"
  register: catalog_result
  changed_when: catalog_result.rc == 0 and (catalog_result.stdout | from_json).changed

- name: Run the trial, if there is a check
  ansible.builtin.import_tasks: trial.yml
  when: check is defined and catalog_result is not unreachable
