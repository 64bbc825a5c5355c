from cache.compiling import kernel


def test_a_kernel_runs_where_no_folder_can_keep_its_code(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    def double(number):
        return 2 * number

    with monkeypatch.context() as patch:
        patch.setattr("os.makedirs", refuse)
        compiled = kernel(double)
    assert compiled(2) == 4 and compiled.stats.cache_path is None
