import json
import os
import stat
import struct
import sys

import numpy as np
import pandas as pd
import pytest

import fastlin as fl
from tests.paths import FIXTURES

VERSION_1 = FIXTURES / "moments-v1.npz"


def test_version_1_file_loads():
    # Saved from size = 1, 2, 4, 7 and price = 3, 4, 9, 15, with the weights 1, 2, 1, 1.
    moments = fl.Moments.load(VERSION_1)
    direct = fl.Moments.from_data([[1], [2], [4], [7]], [3, 4, 9, 15], [1, 2, 1, 1])
    assert (moments.feature_names, moments.target_names) == (("size",), ("price",))
    assert moments.n_samples == 4
    assert (moments.weight_sum, list(moments.means)) == (5, [3.2, 7])
    actual, expected = (fl.LinearRegression().fit_moments(m).summary() for m in (moments, direct))
    np.testing.assert_allclose(
        [*actual.params, *actual.stderr, actual.aic],
        [*expected.params, *expected.stderr, expected.aic],
    )


@pytest.mark.parametrize("unit", [1, 1e-200])
@pytest.mark.parametrize("names", [None, ["größe\0", '"x"']])
def test_round_trip_is_bit_identical(problem, rng, tmp_path, names, unit):
    X, y = problem
    frame = pd.DataFrame(X * unit, columns=names)
    saved = fl.Moments.from_data(frame, y[:, None], rng.random(len(y)))
    saved.save(tmp_path / "day")
    loaded = fl.Moments.load(tmp_path / "day")
    np.testing.assert_equal(vars(loaded), vars(saved))
    assert [path.name for path in tmp_path.iterdir()] == ["day"]


def test_failed_save_preserves_the_old_file(monkeypatch, tmp_path):
    def raise_disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    moments, path = fl.Moments.load(VERSION_1), tmp_path / "m.npz"
    path.write_bytes(b"old")
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        moments.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_corrupted_file_raises_or_loads_unchanged(rng, tmp_path):
    # The products exceed zipfile's buffer, so that their header is read before their checksum.
    X, path = rng.standard_normal((50, 24)), tmp_path / "m.npz"
    (saved := fl.Moments.from_data(X, X[:, 0])).save(path)
    data = path.read_bytes()
    for length in range(0, len(data), 97):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"m\.npz is damaged"):
            fl.Moments.load(path)
    header, directory = data.index(b"products.npy") - 30, data.rindex(b"products.npy") - 46
    indices = [*range(header, header + 150), *range(directory, directory + 58)]
    flips = [(index, bit) for index in indices for bit in range(8)]
    for index, bit in flips + [(index, index % 8) for index in range(0, len(data), 23)]:
        path.write_bytes(data[:index] + bytes([data[index] ^ 1 << bit]) + data[index + 1 :])
        try:
            loaded = vars(fl.Moments.load(path))
        except ValueError as error:
            if "m.npz is damaged" not in str(error):
                raise
        else:
            np.testing.assert_equal(loaded, vars(saved))


def test_unknown_format_or_newer_version_raises(tmp_path):
    path = tmp_path / "m.npz"
    for arrays in {"X": np.eye(2)}, {"header": np.array([{}], dtype=object)}:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=r"not a file from Moments\.save"):
            fl.Moments.load(path)
    np.savez(path, header=json.dumps({"format": "fastlin.Moments", "version": 4}))
    with pytest.raises(ValueError, match="format version 4"):
        fl.Moments.load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
class TestPermissions:
    @pytest.fixture
    def path(self, tmp_path):
        (path := tmp_path / "m.npz").write_bytes(b"old")
        original_umask = os.umask(0o022)
        yield path
        os.umask(original_umask)

    @pytest.fixture
    def other_users_path(self, path):
        if os.geteuid():
            pytest.skip("only root can change a file's owner")
        os.chown(path, 1234, 5678)
        return path

    def save_and_stat(self, path):
        """Save to `path`, and return the file's mode, owner and group."""
        fl.Moments.load(VERSION_1).save(path)
        assert fl.Moments.load(path).n_samples == 4
        return stat.S_IMODE(path.stat().st_mode), path.stat().st_uid, path.stat().st_gid

    def test_a_new_file_follows_the_umask(self, path):
        assert self.save_and_stat(path.with_name("new"))[0] == 0o644

    @pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
    def test_mode_is_preserved_and_mtime_is_updated(self, path, mode):
        path.chmod(mode)
        os.utime(path, (0, 0))
        assert self.save_and_stat(path)[0] == mode
        assert path.stat().st_mtime > 0

    def test_temporary_file_is_created_owner_only(self, path, monkeypatch):
        modes, real_open = [], os.open

        def record_mode(*arguments, **options):
            modes.append(os.fstat(descriptor := real_open(*arguments, **options)).st_mode & 0o777)
            return descriptor

        path.chmod(0o600)
        monkeypatch.setattr(os, "open", record_mode)
        self.save_and_stat(path)
        assert modes == [0o600]

    def test_symlink_is_preserved(self, path):
        path.chmod(0o600)
        (link := path.with_name("link")).symlink_to(path)
        assert self.save_and_stat(link)[0] == 0o600
        assert link.readlink() == path

    def test_owner_and_group_are_preserved(self, other_users_path):
        other_users_path.chmod(0o640)
        assert self.save_and_stat(other_users_path) == (0o640, 1234, 5678)

    @pytest.mark.parametrize(("old", "new"), [(0o660, 0o600), (0o664, 0o644), (0o606, 0o600)])
    def test_different_group_gains_no_permissions(self, other_users_path, monkeypatch, old, new):
        def raise_permission_error(*_):
            raise PermissionError

        other_users_path.chmod(old)
        monkeypatch.setattr(os, "chown", raise_permission_error)
        assert self.save_and_stat(other_users_path)[0] == new

    @pytest.mark.skipif(sys.platform != "linux", reason="needs Linux ACLs")
    def test_acl_comes_from_the_file_not_the_directory(self, path):
        # Version 2, then (tag, permissions, id) for the owner, user 1234, group, mask and others.
        entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
        try:
            os.setxattr(path.parent, "system.posix_acl_default", acl)
        except OSError:
            pytest.skip("this file system has no ACLs")
        self.save_and_stat(path)
        assert "system.posix_acl_access" not in os.listxattr(path)
        os.setxattr(path, "system.posix_acl_access", acl)
        self.save_and_stat(path)
        assert os.getxattr(path, "system.posix_acl_access") == acl

    def test_read_only_file_raises(self, path, monkeypatch):
        path.chmod(0o444)
        if not os.geteuid():  # Root may write to anything.
            monkeypatch.setattr(os, "access", lambda *_: False)
        with pytest.raises(PermissionError, match=r"m\.npz is read-only"):
            self.save_and_stat(path)
        assert path.read_bytes() == b"old"

    def test_a_pipe_is_not_replaced(self, tmp_path):
        os.mkfifo(pipe := tmp_path / "pipe")
        with pytest.raises(FileExistsError, match="not a regular file"):
            self.save_and_stat(pipe)
        assert pipe.is_fifo()
