from fedmeta.cli.main import main

main()
