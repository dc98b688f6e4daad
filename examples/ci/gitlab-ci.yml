# The image is built from the Dockerfile beside this file.
agent:
  image:
    name: $CI_REGISTRY_IMAGE/agent
    entrypoint: [""]
  timeout: 40m # longer than sandbox's deadline, so that sandbox ends the run and reports
  script:
    - sandbox run --timeout 30m --report report.json -- ./agent.sh
  retry:
    max: 2
    exit_codes: 124 # never 122 or 121: something of the last attempt may still be running
  artifacts:
    when: always
    paths: [report.json]
