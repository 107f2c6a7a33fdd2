from normsweep.resources import source_version


def test_the_version_depends_only_on_installed_source(tmp_path, monkeypatch):
    package = tmp_path / "some_checkout"
    (package / ".ipynb_checkpoints").mkdir(parents=True)
    (package / "__init__.py").write_bytes(b"a = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(source_version, "_PACKAGES", [package.name])
    compute_version = source_version.get_source_version.__wrapped__
    installed = compute_version()
    (package / ".ipynb_checkpoints/unet-checkpoint.py").write_text("b = 2\n")
    (package / "__init__.py").write_bytes(b"a = 1\r\n")
    assert compute_version() == installed
    (package / "unet.py").write_text("b = 2\n")
    assert compute_version() != installed
