from mlgo.cli.app import main

main()
