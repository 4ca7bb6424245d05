from planlens.cli import main

main()
