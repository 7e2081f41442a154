"""Every private name of torch and transformers that lorakit uses, and every patch, with a file per subject.

Each file says why no public API is enough. If a private name changes in a new release, one of two things
happens:

- If gradients depend on it, `require_compatible` raises an error.
- If only a measurement depends on it, a `check_*` function fails, and that view is turned off with a warning.
"""
