def pytest_configure(config):
    # OpenAI's SDK says only this of `completions.create`, whose route we serve and test.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")
