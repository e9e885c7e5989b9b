"""The commands plan, links, check, record and replay."""
