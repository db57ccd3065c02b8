from sofa_kernels import bench


def pytest_addoption(parser):
    parser.addoption("--suite", action="append", choices=bench.SUITES, help="default: attention and decoding")
    parser.addoption("--quick", action="store_true", help="a few small cases")
