name: Feature request
description: An analysis or a file format that is missing
labels: [enhancement]
body:
  - type: textarea
    id: request
    attributes:
      label: What do you want to do, and how do you do it today?
    validations:
      required: true
