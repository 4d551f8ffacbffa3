from tests.processes import ROOT


def test_the_quick_subset_names_tests_that_exist():
    paths = (ROOT / "tests/quick.txt").read_text().split()
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
