"""Every setting, declared once. Flags, YAML keys, `LLM(...)` arguments and docs/options.md derive from here."""
