from latentkit.cli.commands import main

main()
