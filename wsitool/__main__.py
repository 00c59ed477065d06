from wsitool.cli.app import main

main()
