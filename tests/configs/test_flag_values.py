from corelm.configs.flag_values import size


def test_sizes():
    assert [*map(size, ["7", "4k", "4K", "25.6k", "2G"])] == [7, 4000, 4096, 25600, 2 << 30]
