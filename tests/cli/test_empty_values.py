from wsitool.cli.printing import print_rows


def test_empty_flags_print_as_a_dash(capsys):
    print_rows([{"slide_id": "s0", "flags": ""}], ["slide_id", "flags"], "table")
    assert capsys.readouterr().out.splitlines()[-1].split() == ["s0", "-"]
