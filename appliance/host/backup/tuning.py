"""The `[backups]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct


class BackupSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Where the nightly timer and `upgrade` put theirs.
    folder: str = "/var/backups/tokenbooth"
    # How many of them stay there.
    keep: Annotated[int, Meta(gt=0)] = 14
    # Takes one off the box, like ["rclone", "copy", "{}", "remote:backups"]. {} is its path.
    copy_command: tuple[str, ...] = ()
    copy_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 3600.0
    # An alert is raised when none has been made and copied for this long.
    stale_hours: Annotated[float, Meta(gt=0)] = 36.0

    def __post_init__(self) -> None:
        if not self.folder.startswith("/"):
            raise ValueError("folder must be an absolute path")
        if self.copy_command and not any("{}" in word for word in self.copy_command[1:]):
            raise ValueError(
                'copy_command is a program and its arguments, with "{}" for the backup\'s path, '
                'like ["cp", "{}", "/mnt/backups"]'
            )
