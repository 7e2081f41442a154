"""Every private name of torch and transformers that lorakit uses, and every patch, a file for each subject.

Each file says what it replaces, why nothing public serves, and until when. There are two kinds of use:

- One that gradients depend on calls `require_fit`, and refuses to go on with a torch that it doesn't fit.
- One that only measures has a `check_*` function. If that fails, the view is switched off with a warning.
"""
