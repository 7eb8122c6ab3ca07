# Three pods, each with your app and Ringway. It needs Kubernetes 1.29, your two images, and:
#
#   kubectl create secret generic ringway \
#     --from-literal=secret=$(openssl rand -hex 32) --from-literal=token=$(openssl rand -hex 32)
#   kubectl create configmap ringway --from-file=ringway.toml
apiVersion: v1
kind: Service
metadata:
  name: app-peers
spec:
  clusterIP: None
  # Seeds must be found before any pod is ready.
  publishNotReadyAddresses: true
  selector: { app: app }
  ports:
    - { name: peer, port: 7946 }
---
apiVersion: v1
kind: Service
metadata:
  name: app
spec:
  selector: { app: app }
  ports:
    - { name: http, port: 80, targetPort: gateway }
    - { name: api, port: 8081, targetPort: api }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: app
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: app }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: app
spec:
  replicas: 3
  serviceName: app-peers
  # The store is founded only once all three run.
  podManagementPolicy: Parallel
  # Readiness does not wait for the store, so this gives a restarted voter time to catch up.
  minReadySeconds: 15
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
    spec:
      terminationGracePeriodSeconds: 60
      enableServiceLinks: false
      securityContext: { fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: app }
      # As a restartable init container, the app is stopped only after Ringway has drained.
      initContainers:
        - name: app
          image: your-app
          restartPolicy: Always
          env:
            - { name: PORT, value: "3000" }
            - { name: RINGWAY_API_URL, value: "http://127.0.0.1:8081" }
            - name: RINGWAY_API_TOKEN
              valueFrom:
                secretKeyRef: { name: ringway, key: token }
          # Ringway is ready while any pod's app can serve, so only this probe halts the rollout of a broken image.
          # It asks Ringway, since the app should listen on loopback alone, where the kubelet cannot reach it.
          readinessProbe:
            httpGet: { path: /_ringway/app, port: 8080 }
            periodSeconds: 2
      containers:
        - name: ringway
          image: ringway
          args:
            - serve
            - --app=http://127.0.0.1:3000
            - --join=app-peers
            - --expect=3
            - --config=/etc/ringway/ringway.toml
            - --log-format=json
          env:
            - { name: RINGWAY_SECRET_FILE, value: /etc/ringway-secrets/secret }
            - { name: RINGWAY_API_TOKEN_FILE, value: /etc/ringway-secrets/token }
            - name: RINGWAY_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - { name: RINGWAY_ADVERTISE, value: $(POD_IP) }
          ports:
            - { name: gateway, containerPort: 8080 }
            - { name: api, containerPort: 8081 }
          livenessProbe:
            httpGet: { path: /_ringway/live, port: gateway }
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /_ringway/ready, port: gateway }
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/ringway }
            - { name: config, mountPath: /etc/ringway }
            - { name: secrets, mountPath: /etc/ringway-secrets }
      volumes:
        - name: config
          configMap: { name: ringway }
        - name: secrets
          secret: { secretName: ringway }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 16Gi }
