from flowbridge.cli import main

main(prog_name="flowbridge")
