from bpd_prob.cli import main

if __name__ == "__main__":
    main()
