"""The core that all trainers share. Importing it, `config`, `errors`, `files` or `text` does not load torch."""
