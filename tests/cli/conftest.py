import json
from dataclasses import dataclass

import pytest

from metaflow_dagster.cli import main


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture
def mfd(tmp_path, monkeypatch, capsys):
    """Runs `mfd` in this process, in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MFD_HOME", raising=False)

    def run(*arguments, code=0):
        capsys.readouterr()
        done = Done(main(list(map(str, arguments))), *capsys.readouterr())
        assert done.code == code, done.out + done.err
        return done

    return run


@pytest.fixture
def put(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())

    return write


@pytest.fixture
def parts(put):
    """A home with one dimension, fed by in/*.csv."""
    put("metadata_seeds/datasets.csv", "dataset,path\nfeed,in/*.csv\n")
    put("metadata_seeds/tables.csv", "table,source\ndw.part,feed\n")
    put(
        "metadata_seeds/columns.csv",
        "table,column,type,key,sensitive\ndw.part,part_key,bigint,surrogate\ndw.part,code,text,business\n"
        "dw.part,qty,int\ndw.part,owner,text,,true\n",
    )
    put("in/1.csv", "code,qty,owner\nP1,5,Wren\nP2,7,Quill\n")
