# The image is built from the Dockerfile beside this file.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  backoffLimit: 2
  podFailurePolicy:
    rules:
      - action: FailJob # retry after a timeout, and after nothing else
        onExitCodes:
          containerName: agent
          operator: NotIn
          values: [124]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15 # longer than --grace
      containers:
        - name: agent
          image: registry.example.com/agent
          command: [sandbox, run, --timeout, 30m, --grace, 5s, --, ./agent.sh]
          terminationMessagePolicy: FallbackToLogsOnError
