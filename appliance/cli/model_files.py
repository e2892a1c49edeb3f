"""`tokenbooth model verify` and `model gc`."""

import click

from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, cell
from appliance.cli.progress import ProgressLine
from appliance.client import models
from appliance.client.connection import Connection
from appliance.errors import Invalid
from appliance.host.cache_work import size_text
from appliance.host.served_models import restore_files
from appliance.registry import mirror
from appliance.registry.claims import adding_to_cache
from appliance.registry.collecting import Collected, collect
from appliance.registry.digests import FileMismatch
from appliance.registry.version_rows import Version, find_name, find_version, versions_of
from appliance.store.database import Store


@click.command()
@click.argument("model", metavar="NAME[@VERSION]")
@click.option("--repair", is_flag=True, help="Fetch what is missing or damaged again.")
@with_connection
def verify(invocation: Invocation, connection: Connection, model: str, repair: bool) -> None:
    """Read a model's files, and compare each with its digest. A bare name checks every version.

    \b
    Example:
      tokenbooth model verify Qwen/Qwen3-8B --repair
    """
    progress = ProgressLine()
    with Store(invocation.home.store) as store:
        versions = _versions(store, model)
        with progress:
            for version in versions:
                if repair:
                    models.require_admin(connection)
                    with adding_to_cache(invocation.home):
                        restore_files(invocation.home, store, version, progress, repair=True)
                else:
                    _verify(version, progress)
    sound = [
        {"name": v.name, "version": v.version, "files": len(v.manifest.files)} for v in versions
    ]
    lines = [f"{v.label}: all {len(v.manifest.files)} files are sound." for v in versions]
    invocation.show(sound, lambda: "\n".join(lines))


@click.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be freed.")
@click.option("--forget-missing-homes", is_flag=True, help="Free what deleted homes used, too.")
@with_connection
def gc(
    invocation: Invocation, connection: Connection, dry_run: bool, forget_missing_homes: bool
) -> None:
    """Free the model files that no version uses, in this home or another of this user's.

    \b
    Example:
      tokenbooth model gc --dry-run
    """
    models.require_admin(connection)
    done = collect(invocation.home, dry_run=dry_run, forget_missing=forget_missing_homes)
    if done.freed_files and not dry_run:
        models.note_collection(connection, done)
    invocation.show(done, lambda: _collected(done))


def _versions(store: Store, typed: str) -> list[Version]:
    if "@" in typed:
        return [find_version(store, typed)]
    name = find_name(store, typed)
    if versions := [each for each in versions_of(store, name) if each.state != "retired"]:
        return versions
    raise Invalid(f"Every version of {name} is retired. Name one, as in {name}@VERSION.")


def _verify(version: Version, progress: ProgressLine) -> None:
    try:
        mirror.verify_files(version.folder, version.manifest, progress)
    except FileMismatch as error:
        raise Invalid(f"{error} {mirror.repair_advice(version.label)}") from None


def _collected(done: Collected) -> str:
    lines = [
        f"{'Would free' if done.dry_run else 'Freed'} {size_text(done.freed_bytes)} in "
        f"{done.freed_files} files. Versions use {size_text(done.kept_bytes)}."
    ]
    if done.missing_homes:
        lines += [
            "These homes are gone, and what they used is kept until --forget-missing-homes:",
            *(f"  {cell(home)}" for home in done.missing_homes),
        ]
    return "\n".join(lines)
