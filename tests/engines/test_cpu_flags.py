"""The CPU's flags, which select the 8-bit graph and are part of the engine cache's key."""

import pytest

from plateful.engines.protocol import read_cpu_flags


@pytest.mark.parametrize(
    ("cpuinfo", "expected_flags"),
    [
        ("processor\t: 0\nflags\t\t: sse2 avx_vnni\nvmx flags\t: ept\n", {"sse2", "avx_vnni"}),
        ("processor\t: 0\nFeatures\t: fp asimddp\nCPU part\t: 0xd42\n", {"fp", "asimddp"}),
        ("processor\t: 0\n", set()),
    ],
    ids=["x86_64", "aarch64", "unknown"],
)
def test_read_cpu_flags_parses_each_architecture(tmp_path, cpuinfo, expected_flags):
    (cpuinfo_path := tmp_path / "cpuinfo").write_text(cpuinfo)
    assert read_cpu_flags(cpuinfo_path) == expected_flags
