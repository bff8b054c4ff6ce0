import shlex
import shutil
import sys
import zipfile

from tests.commands import ROOT


def test_the_files_that_the_image_copies_build_a_whole_wheel(launch, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    let_in = (ROOT / ".dockerignore").read_text().split()
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        for name in shlex.split(line)[1:-1] if line.startswith("COPY ") else ():
            assert f"!{name}" in let_in
            copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
            copy(ROOT / name, source / name)

    launch(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source).ends()

    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    package = source / "rl_transport"
    wanted = [*package.rglob("*.lua"), *package.rglob("*.py"), package / "py.typed"]
    assert any(name.endswith(".lua") for name in packed)
    assert packed == {str(path.relative_to(source)) for path in wanted}


def test_importing_loads_neither_torch_nor_gymnasium(launch):
    program = "import sys, rl_transport, rl_transport._tools.cli; print(*sys.modules)"
    loaded = set(launch(sys.executable, "-c", program).ends().split())
    assert "rl_transport" in loaded and not loaded & {"torch", "gymnasium"}
