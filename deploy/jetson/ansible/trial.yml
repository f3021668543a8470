# Lets a new release or catalog serve, and then fails unless `check` succeeds.

- name: Wait for the trial period
  ansible.builtin.wait_for: {timeout: "{{ trial_seconds | default(60) }}"}
  when: trial_seconds | default(60) | int > 0

- name: Run the check command
  ansible.builtin.shell: "{{ check }}"
  register: check_result
  changed_when: false
  when: check is defined

- name: Fail if the device was unreachable during the check
  ansible.builtin.fail: {msg: the connection was lost}
  when: check_result is unreachable
