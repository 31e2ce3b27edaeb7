import gc


def run() -> None:
    # What imports create lives for ever: collecting it would slow the start, and lengthen every later pause.
    gc.disable()
    from sandkeeper_server.startup.main import main

    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    run()
