name: Bug report
description: An error, or a result that looks wrong
labels: [bug]
body:
  - type: textarea
    id: report
    attributes:
      label: What happened, and what did you expect?
      description: Give the smallest script or command that shows it. Attach no patient data.
    validations:
      required: true
  - type: textarea
    id: traceback
    attributes:
      label: The whole error
      description: The command shows it with `--traceback`.
      render: pytb
  - type: textarea
    id: versions
    attributes:
      label: Versions
      description: Your system, and the output of `pip list`.
      render: text
    validations:
      required: true
