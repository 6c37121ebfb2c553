name: Bug report
description: A wrong result, an error, a crash, or a GPU that is not used.
labels: [bug]
body:
  - type: textarea
    id: what-happened
    attributes:
      label: What happened, and what did you expect?
      description: Include the whole error message or warning, if there was one.
    validations:
      required: true
  - type: textarea
    id: program
    attributes:
      label: A small program that shows it
      description: Made-up data is best. A saved Study holds some of your data, so think before you attach one.
      render: python
  - type: textarea
    id: check
    attributes:
      label: The output of `python -m vmapnets check`
      description: >-
        Run it in the environment that has the fault, and paste all of it. It names your platform and the versions
        of the packages, so we need it even if you have no GPU. With a GPU it also tests the card, which may take
        about three minutes.
      render: text
    validations:
      required: true
