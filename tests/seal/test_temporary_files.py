"""Programs that do not read TMPDIR can still make temporary files."""

import pytest

from support.grids import any_of, each_of
from support.seals import outside, shell
from support.terminals import need

JAVA = """
class Main {
    public static void main(String[] words) throws Exception {
        System.out.println(java.io.File.createTempFile("abc", null).delete());
        System.out.println(System.getProperty("mine"));
    }
}
"""


@pytest.fixture(params=["unset", "read-only", "writable"])
def confined(request, sealed):
    """With each kind of TMPDIR that a caller may have."""
    outside(sealed, """mkdir -p work/tmp "it's \\"odd\\"" """)
    sealed.env.pop("TMPDIR", None)
    if request.param != "unset":
        name = "work/tmp" if request.param == "writable" else 'it\'s "odd"'
        sealed.env |= {"TMPDIR": f"{sealed.folder}/{name}", "TMPPREFIX": "/var/tmp/zsh"}
    sealed.options += ["--write", "work"]
    return sealed


@any_of("anyone")
def test_a_here_document_in_zsh_does_not_empty_its_file(confined):
    outside(confined, "echo old > work/file")
    done = confined.run(command=[need("zsh"), "-fc", "cat > work/file <<EOF\nnew\nEOF"])
    assert (confined.folder / "work/file").read_text() == "new\n", done.err


@pytest.mark.slow
@each_of("confined")
@any_of("anyone")
def test_java_makes_one_and_keeps_the_callers_options(confined):
    (confined.folder / "Main.java").write_text(JAVA)
    confined.env["JAVA_TOOL_OPTIONS"] = "-Dmine=kept -XX:TieredStopAtLevel=1"
    need("javac")
    done = shell(confined, script="java Main.java")
    assert done.out == "true\nkept\n", done.err


def test_nothing_is_set_where_tmp_can_be_written(mounted):
    script = 'echo "$TMPPREFIX$JAVA_TOOL_OPTIONS"'
    for name in ("TMPPREFIX", "JAVA_TOOL_OPTIONS"):
        mounted.env.pop(name, None)
    assert shell(mounted, "--write", ".", script=script).out == "\n"
