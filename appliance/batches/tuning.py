"""The `[batches]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(gt=0)]


class BatchSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Off by default, since files are the only content that the box stores.
    enabled: bool = False
    discount_percent: Annotated[int, Meta(ge=0, le=100)] = 50
    max_file_bytes: Count = 200 * 2**20
    max_lines: Count = 50_000
    # For each tenant: its files, its uploads under way and its running batches' answers.
    quota_bytes: Count = 2 * 2**30
    max_files: Count = 1_000
    max_unfinished: Count = 100
    # Beyond these, a tenant's oldest ended batches are forgotten.
    max_records: Count = 2_000
    # Files never take this last part of the disk, which the store needs.
    min_free_bytes: Annotated[int, Meta(ge=0)] = 2**30
    # The longest that a file, or the record of an ended batch, is kept.
    keep_days: Annotated[float, Meta(gt=0, le=3650)] = 30.0
    upload_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 900.0
    # In the whole box: the batches that run at once, and their lines that run or wait for a slot.
    max_running: Count = 16
    max_open_lines: Count = 2_048
