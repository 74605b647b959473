"""What pytest alone would pass."""


def test_functions_and_classes_outside_unittest(project):
    project.tests("""
        import threading
        @pytest.fixture
        def device(): return "cpu"
        @devtest.onlyCUDA
        def test_skipped(device): assert 0
        @devtest.onlyCUDA
        def test_no_device(): pass
        @devtest.expectedFailureCPU
        def test_unread(device): pass
        def test_false(): return False
        def test_thread():
            (thread := threading.Thread(target=pytest.fail)).start()
            thread.join()
        def test_twice(): assert 0
        def test_twice(): pass
        @devtest.onlyCUDA
        class TestMarked:
            def test(self): pass
        class TestInit:
            def __init__(self): pass
            def test(self): pass
        class TestSilent(unittest.TestCase):
            def run(self, result): pass
            def test(self): pass
    """)
    failed = "test_no_device test_false test_thread TestSilent::test"
    lost = ["Functions_not_run::test_twice", "TestInit_not_run::test_class"]
    assert project.run().outcomes == {
        **dict.fromkeys([*failed.split(), *lost], "failed"),
        **dict.fromkeys(["test_unread", "TestMarked::test"], "error"),
        "test_skipped": "skipped",
        "test_twice": "passed",
    }


def test_a_file_that_does_not_use_devtest_keeps_the_rules_of_pytest(project):
    project.tests("def test_ours(): pass")
    project.add("test_theirs.py", "def test(): assert 0\ndef test(): return False")
    assert project.run().status == 0


def test_each_module_runs_its_own_cleanups(project):
    source = """
        done = []
        unittest.addModuleCleanup(done.append, 1)
        def setUpModule(): unittest.addModuleCleanup(lambda: 1 / {})
        class Test{}(TestCase):
            def test(self): self.assertFalse(done)
    """
    project.tests(source.format(0, "A"), "test_a.py")
    project.tests(source.format(1, "B"), "test_b.py")
    assert project.run().outcomes == {"TestA::test": "passed+error", "TestB::test": "passed"}


def test_pytest_exit_with_status_0(project):
    project.tests("def test_a(): pytest.exit('enough', returncode=0)\ndef test_b(): pass")
    run = project.run()
    assert run.status == 1 and "ended the run early" in run.output


def test_the_device_flag_of_a_project_does_not_start_sim(project):
    project.add("conftest.py", "def pytest_addoption(parser): parser.addoption('--device')")
    project.tests("def test(): assert not hasattr(torch, 'sim')")
    assert project.run("--device=sim").status == 0


def test_a_thread_may_die_where_the_warning_of_pytest_is_ignored(project):
    project.tests("""
        import threading
        @pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
        def test():
            (thread := threading.Thread(target=lambda: 1 / 0)).start()
            thread.join()
    """)
    assert project.run().status == 0
