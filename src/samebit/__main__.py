from samebit.cli.main import main

main()
