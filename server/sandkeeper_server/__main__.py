import gc


def run() -> None:
    # What imports create is never garbage. Scanning it would slow the start and every later collection.
    gc.disable()
    from sandkeeper_server.startup.main import main

    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    run()
