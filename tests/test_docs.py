"""The docs' links, and the program in docs/how-attention-works.md, run from the page itself."""

import re
from pathlib import Path

import numpy as np
import pytest
from server_process import GPT2, T5

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "how-attention-works.md"


def test_numpy_example_matches_the_server(serve, capsys):
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL))
    for port, model in (8000, GPT2), (8001, T5):
        program = program.replace(f"http://127.0.0.1:{port}", str(serve(model).base_url).rstrip("/"))
    namespace = {}
    exec(program, namespace)

    assert namespace["maps"].shape == (12, 12, 12, 12)
    np.testing.assert_allclose(namespace["response"]["weights"], namespace["maps"].reshape(144, 12, 12), atol=1e-4)
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["0.85", "0.43", "house blue", "x..xxxxxxx.", "x..x..xxxx."]
    assert all(line in program for line in lines)  # the comments quote them


@pytest.mark.parametrize("page", [PAGE, ROOT / "docs" / "design.md"], ids=lambda page: page.name)
def test_source_links_point_to_their_definitions(page):
    links = re.findall(r"\[`([\w.]+)`\]\((\.\./[^)]+)\)", page.read_text(encoding="utf-8"))
    assert links
    for name, target in links:
        source = (page.parent / target).read_text(encoding="utf-8")
        assert target.endswith(name) or re.search(rf"(def|class) {name.split('.')[-1]}\b", source), (name, target)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("pattern", ["*.md", "docs/*.md", "examples/*.md"])
def test_links_resolve_to_a_file_and_heading(pattern):
    links = [
        (page, path, anchor)
        for page in ROOT.glob(pattern)
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
    ]
    assert links
    for page, path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists(), (page.name, path)
        assert not anchor or anchor in list_anchors(target), (page.name, path, anchor)
