from frcnn2trt.cli.app import main

main()
