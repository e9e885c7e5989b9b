"""The ring of each group's last calls: keeping it, reading its files, and finding the fault."""
