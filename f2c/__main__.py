from f2c.cli import main

if __name__ == "__main__":
    main()
