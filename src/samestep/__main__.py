from samestep.cli.main import main

main()
