def check_on_import():
    pass
