# The prompt that `agent.prompt: builtin` names. It has the form of mini-SWE-agent's files.
agent:
  system_template: |
    You work alone at a Linux terminal, through the bash tool.
  instance_template: |
    {{ task }}

    How this works:

    - Every reply of yours needs at least one call to the bash tool.
    - Each command starts in a new shell. Files and background jobs last; `cd` and variables do not.
    - Nobody can answer a prompt, so use commands that ask nothing. Put slow ones in the background.
    - Check your work before you hand it in.
    - To hand it in, run just this, after which you can do no more:
      `echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT`

    The machine is {{ system }} on {{ machine }}.
environment:
  env: {PAGER: cat, MANPAGER: cat, GIT_PAGER: cat, PIP_PROGRESS_BAR: "off", TQDM_DISABLE: "1"}
model:
  observation_template: |
    {%- set left_out = (output.output | length) - 10000 -%}
    exit status {{ output.returncode }}
    {% if output.exception_info %}{{ output.exception_info }}
    {% endif -%}
    {% if left_out > 0 -%}
    {{ output.output[:5000] }}
    [{{ left_out }} characters left out]
    {{ output.output[-5000:] }}
    {%- else -%}
    {{ output.output }}
    {%- endif %}
  format_error_template: |
    {% if finish_reason == "length" -%}
    That reply hit the length limit and was discarded. Be briefer, and end with a call to bash.
    {%- else -%}
    That reply was discarded. {{ error }} Call the tool bash with {"command": "..."}.
    {%- endif %}
wording:
  no_call: It called no tool.
  bad_json: "Its arguments were not JSON: {}. "
  unknown_tool: "There is no tool named {}. "
  no_command: It gave no command.
  failed: "The command did not finish: {}"
