"""The Python examples in the README and the docs run as written."""

import re
import shutil

import pytest
from support import ROOT

import latentkit as lk

EXAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "experiments" / "data", tmp_path / "experiments" / "data")
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[page], page, "exec", dont_inherit=True), {"__name__": "__main__"})
    assert "converged" in capsys.readouterr().out


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: latentkit\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(listed) >= set(lk.__all__) - {"testing"}
