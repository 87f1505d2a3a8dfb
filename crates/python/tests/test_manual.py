"""The manual's `python` and `pycon` blocks, on a simulated machine with four GPUs."""

import re

import pytest
from conftest import GPU_HOST, ROOT

BLOCKS = [
    pytest.param(found[1], found[2], id=f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    for text in [page.read_text()]
    for found in re.finditer(r"^```(python|pycon)\n(.*?)^```", text, re.M | re.S)
]
DOCTEST = """
    import doctest, sys
    test = doctest.DocTestParser().get_doctest(sys.argv[1], {}, "block", None, 0)
    failed, tried = doctest.DocTestRunner().run(test, out=sys.stderr.write)
    assert tried and not failed
"""


def test_the_blocks_are_found():
    assert {block.id.partition(":")[0] for block in BLOCKS} >= {"README.md", "python.md"}


@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_block(script, language, code):
    machine = {"PINFOLD_BACKEND": "sim", "PINFOLD_TOPOLOGY": str(GPU_HOST)}
    if language == "pycon":
        script(DOCTEST, code, **machine)
    elif re.search("^(import|from) torch", code, re.M):
        # `cargo xtask guest --full` runs these, where there is torch.
        compile(code, "block", "exec")
    else:
        script(code, **machine)
