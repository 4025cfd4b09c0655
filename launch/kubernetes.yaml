# The digits example on two pods of two ranks: kubectl create -f launch/kubernetes.yaml
# Put in your own image, and a claim that both pods can write to. This file is the output of:
#   metaopt launch --via kubernetes --dry-run --nodes 2 --procs-per-node 2 --image metaopt:latest
#     --volume checkpoints:/checkpoints examples/digits.py --checkpoints /checkpoints/digits
apiVersion: v1
kind: Service
metadata:
  name: digits
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: metaopt
    app.kubernetes.io/instance: digits
---
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: Ignore
      onExitCodes:
        operator: In
        values:
        - 143
  template:
    metadata:
      labels:
        app.kubernetes.io/name: metaopt
        app.kubernetes.io/instance: digits
    spec:
      subdomain: digits
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      securityContext:
        fsGroup: 1001
        fsGroupChangePolicy: OnRootMismatch
      containers:
      - name: train
        image: "metaopt:latest"
        command:
        - metaopt
        - launch
        args:
        - --name=digits
        - --nodes=2
        - --procs-per-node=2
        - "--node-rank=$(JOB_COMPLETION_INDEX)"
        - --master-addr=digits-0.digits
        - --master-port=29500
        - "--"
        - examples/digits.py
        - --checkpoints
        - /checkpoints/digits
        env:
        - name: JOB_COMPLETION_INDEX
          valueFrom:
            fieldRef:
              fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"
        volumeMounts:
        - name: shm
          mountPath: /dev/shm
        - name: claim-0
          mountPath: /checkpoints
        resources:
          requests:
            cpu: "2"
            memory: "2Gi"
      volumes:
      - name: shm
        emptyDir:
          medium: Memory
      - name: claim-0
        persistentVolumeClaim:
          claimName: checkpoints
