"""The box as a systemd service: install, restart, upgrade and uninstall."""
