"""The key that signs reports travels with a backup's secrets, and only with them."""

from appliance.host.backup.making import make_backup
from appliance.isolation.signing import ensure_key, key_path, public_hex, read_key
from tests.support.backups import PASSPHRASE, members, restore


def test_a_restored_box_signs_with_the_same_key(used, elsewhere, tmp_path):
    ensure_key(used)
    make_backup(used, file := tmp_path / "signed.tar.gz", lambda: PASSPHRASE)
    assert key_path(used).read_bytes() not in b"".join(members(file).values())
    restore(elsewhere, file)
    assert public_hex(read_key(elsewhere)) == public_hex(read_key(used))
