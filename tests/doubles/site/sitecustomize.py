from tests.doubles import install

install()
