import subprocess

import pytest

from benchmarks import gpu_report


def test_the_report_goes_on_after_a_failure_and_holds_no_path(gpu, tmp_path, monkeypatch):
    (tmp_path / "test_example.py").write_text(
        "import pytest\npytestmark = pytest.mark.gpu\n"
        "def test_good(): pass\ndef test_bad(): raise OSError(__file__)\ndef test_two(): pytest.skip(__file__)\n"
    )
    monkeypatch.setattr(gpu_report, "ROOT", tmp_path)

    def raise_error():
        raise subprocess.CalledProcessError(1, str(tmp_path))

    parts = {"tests": gpu_report.run_gpu_tests, "epochs": raise_error, "machine": gpu_report.print_machine}
    assert not gpu_report.write_report(parts, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    for expected in (
        "1 passed, 1 failed, 1 skipped",
        "`test_bad`",
        "epochs (CalledProcessError)",
        "fake GPU (80 GiB)",
    ):
        assert expected in report
    assert str(tmp_path) not in report
    assert gpu_report.write_report({"machine": gpu_report.print_machine}, tmp_path / "report.md")


def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match="sees no GPU"):
        gpu_report.main()
