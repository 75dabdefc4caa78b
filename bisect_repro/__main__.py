from bisect_repro.cli.main import main

main()
