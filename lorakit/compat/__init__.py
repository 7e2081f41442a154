"""Every private name of torch and transformers that lorakit uses, and every patch, by subject."""
